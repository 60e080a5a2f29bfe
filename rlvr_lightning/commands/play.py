"""rlvr-lightning play"""

from rlvr_lightning.commands.parsing import settings_of
from rlvr_lightning.errors import require
from rlvr_lightning.workflows.playing import load_page


def main(argv: list[str]) -> None:
    settings = settings_of("play", argv)
    port = settings.config.port
    require(port is None or 0 < port < 2**16, "--port must be from 1 to 65535.")
    page = load_page(settings)
    from rlvr_lightning.pages.serving import serve  # Gradio is an extra, which load_page has asked for

    print(f"Open {serve(page, settings.config.host, port)} in your browser. Ctrl-C stops the server.", flush=True)
    page.block_thread()
