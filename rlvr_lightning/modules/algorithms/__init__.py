"""One file for each method. `rlvr_lightning.modules` exports them."""
