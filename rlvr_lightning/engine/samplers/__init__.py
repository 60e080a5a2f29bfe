"""Samplers. To bring your own, subclass `Sampler` and give its import path as `--model.sampler`."""

from rlvr_lightning.engine.samplers.base import Request, Sample, Sampler, SamplerSettings, Truncation
from rlvr_lightning.engine.samplers.plain import PlainSampler
from rlvr_lightning.engine.samplers.tree import TreeSampler

__all__ = ["PlainSampler", "Request", "Sample", "Sampler", "SamplerSettings", "TreeSampler", "Truncation"]
