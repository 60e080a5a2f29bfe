from rlvr_lightning.cli import main

raise SystemExit(main())
