"""Tic-Tac-Toe: a game of several turns, against a scripted opponent."""

from rlvr_lightning.environments.tictactoe.environment import CORRECTION, SYSTEM_PROMPT, TicTacToe

__all__ = ["CORRECTION", "SYSTEM_PROMPT", "TicTacToe"]
