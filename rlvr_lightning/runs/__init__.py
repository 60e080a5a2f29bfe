"""The run folder and what is in it: checkpoints, the trust that they get, exports, cards and the Hub."""
