"""Each command's own settings, beside those of the model, the data and the trainer."""

from collections.abc import Callable
from typing import Literal

from jsonargparse import ArgumentParser

from rlvr_lightning.rollout.endpoint import EndpointPlayer
from rlvr_lightning.usage import COMMANDS
from rlvr_lightning.workflows.initializing import Size


def _player(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--player",
        type=Literal["solver", "random", "model", "endpoint"] | None,
        help="Who replies. By default the endpoint if there is one, or else the model (collect: the solver, "
        "unless there is a --ckpt_path).",
    )
    parser.add_argument("--endpoint.base_url", type=str | None, help="Such as http://127.0.0.1:8000/v1.")
    parser.add_argument("--endpoint.model", type=str | None, help="The server's name for the model.")
    parser.add_class_arguments(EndpointPlayer, "endpoint", skip={"base_url", "model"}, instantiate=False)


def _fit(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=str | None,
        help="The run's folder. If it has a last.ckpt the run carries on from there, so a restarted job loses nothing.",
    )


def _predict(parser: ArgumentParser) -> None:
    parser.add_argument("prompts", type=str, help="Rows with a prompt column, or a .txt file with a prompt a line.")
    parser.add_argument("--output", type=str | None, help="A .jsonl file. By default, one in a new folder of runs/.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy, as in evaluation.")
    parser.add_argument("--top_k", type=int, default=0, help="Draw from only so many of the likeliest tokens.")
    parser.add_argument("--top_p", type=float, default=1.0, help="And from the fewest that make up this probability.")


def _score(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", type=str, help="Rows of id, completion (or messages) and num_tokens.")
    parser.add_argument(
        "--split",
        type=Literal["dev", "test"] | None,
        help="The tasks to score on. By default dev, or test if the first id is found only there.",
    )
    parser.add_argument("--json", action="store_true", help="Print the metrics as one JSON object.")


def _check(parser: ArgumentParser) -> None:
    parser.add_argument("--tasks", type=int, default=4, help="Tasks to play a group of episodes on.")


def _collect(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=str, required=True, help="The JSONL file of conversations.")
    parser.add_argument(
        "--count", type=int | None, help="Episodes to play. By default one for each training task of a file, or 200."
    )
    parser.add_argument(
        "--filters", type=str, nargs="*", default=[], help="Conditions that a kept episode meets, such as 'reward>=1'."
    )
    parser.add_argument("--temperature", type=float, default=1.0, help="Of a local model's sampling. 0 is greedy.")
    _player(parser)


def _init_model(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=str, required=True, help="The model's folder.")
    parser.add_class_arguments(Size, "size")


def _play(parser: ArgumentParser) -> None:
    parser.add_argument("--host", type=str, default="127.0.0.1", help="0.0.0.0 opens the page to your network.")
    parser.add_argument("--port", type=int | None, help="By default, the first free one from 7860.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy, as in evaluation.")


OWN_OPTIONS: dict[str, Callable[[ArgumentParser], None]] = {
    "fit": _fit,
    "validate": _player,
    "test": _player,
    "predict": _predict,
    "score": _score,
    "check": _check,
    "collect": _collect,
    "init-model": _init_model,
    "play": _play,
}


def export_parser() -> ArgumentParser:
    """`export` takes no config."""
    parser = ArgumentParser(prog="rlvr-lightning export", description=COMMANDS["export"], exit_on_error=False)
    parser.add_argument("--ckpt_path", type=str, required=True, help="A path, or hf://OWNER/REPO/last.ckpt.")
    parser.add_argument("--output", type=str | None, help="A new or empty folder, or an earlier export to replace.")
    parser.add_argument("--adapter", action="store_true", help="Write the LoRA adapter alone, not the merged model.")
    parser.add_argument("--space", action="store_true", help="Write a folder that is ready to be a Hugging Face Space.")
    parser.add_argument("--push", type=str | None, help="Push to this Hub repo, OWNER/NAME.")
    parser.add_argument("--public", action="store_true", help="Let that repo be public.")
    parser.add_argument("--model_name_or_path", type=str | None, help="Where a LoRA run's base model is now.")
    parser.add_argument("--trust_checkpoint", action="store_true", help="Run the code that the checkpoint names.")
    return parser
