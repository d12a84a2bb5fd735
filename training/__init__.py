"""The scripts that train the bundled models. `training/run` runs them all."""
