"""Each command's short help."""

import subprocess
import sys

import short_help

from rlvr_lightning import usage


def test_no_help_imports_anything_heavy():
    script = "import sys; from rlvr_lightning.cli import main, usage; main(['--help']); main(['--version']); "
    script += "assert not any(main([command, '--help']) for command in usage.COMMANDS); "
    script += "assert not {'torch', 'lightning', 'transformers', 'jsonargparse'} & sys.modules.keys()"
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "quickstart.yaml" in out and all(f"usage: rlvr-lightning {command} " in out for command in usage.COMMANDS)


def test_the_help_is_current_and_short():
    for command, text in short_help.helps():
        assert usage.help_file(command).read_text(encoding="utf-8") == text, "Run: python tests/helpers/short_help.py"
        assert len(text.splitlines()) < 80
