"""rlvr-lightning validate"""

from functools import partial
from pathlib import Path

from rlvr_lightning.callbacks import GreedyEval
from rlvr_lightning.errors import log
from rlvr_lightning.rollout import loop
from rlvr_lightning.rollout.evaluation import evaluate
from rlvr_lightning.runs.checkpoints import KEY
from rlvr_lightning.runs.folder import new_folder
from rlvr_lightning.runs.scores import print_scores
from rlvr_lightning.workflows.players import add_player_arguments, other_player, player_name, progress_lines
from rlvr_lightning.workflows.running import running, write_config
from rlvr_lightning.workflows.settings import Settings


def main(argv: list[str], command: str = "validate") -> None:
    settings = Settings(command, argv, add_player_arguments)
    if player_name(settings) != "model":
        _score_player(settings)
        return
    module = settings.module
    prepare_data(settings)
    with running(settings) as (trainer, folder):
        getattr(trainer, command)(module, datamodule=settings.data, ckpt_path=settings.ckpt_path, verbose=False)
    if trainer.is_global_zero:
        scores = next(callback for callback in vars(trainer)["callbacks"] if isinstance(callback, GreedyEval))
        _report("test" if command == "test" else "dev", scores.latest, folder)


def _score_player(settings: Settings) -> None:
    """The solver, the random player and an endpoint need no trainer."""
    player = other_player(settings)
    data = settings.data
    prepare_data(settings)
    tasks = data.test_tasks if settings.command == "test" else data.dev_tasks
    show = progress_lines()
    folder = new_folder(settings.config.trainer.default_root_dir, settings.command)
    try:
        play = partial(loop.play, data.environment, player)
        result = evaluate(data.environment, play, tasks, lambda done, total: show(len(done), total))
    except BaseException:
        folder.rmdir()
        raise
    write_config(settings, folder)
    result.write(folder)
    _report(player_name(settings), result.metrics, folder)


def _report(title: str, metrics: dict[str, float], folder: Path) -> None:
    print_scores({title: metrics})
    print(f"\nWrote predictions.jsonl and metrics.json in {folder}")


def prepare_data(settings: Settings) -> None:
    """Read the tasks. Where the files of the checkpoint's run are not on this machine, its own dev set serves."""
    data = settings.data
    checkpoint = settings.checkpoint
    if checkpoint and settings.command != "test":
        stored = checkpoint[KEY]["config"]["data"].get("init_args", {})
        files = {key: getattr(data, key) for key in ("train_file", "dev_file", "test_file")}
        gone = [key for key, path in files.items() if path and path == stored.get(key) and not Path(path).exists()]
        state = checkpoint.get(type(data).__qualname__)
        if gone and state and files["dev_file"] == stored.get("dev_file"):
            log.info(f"{files[gone[0]]} is not here, so the dev set is the checkpoint's own copy.")
            data.recall_dev_tasks(state)
        elif "test_file" in gone:
            data.test_file = None
    data.setup(settings.command)
