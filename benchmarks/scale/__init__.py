"""The parts of scripts/bench-scale.sh."""
