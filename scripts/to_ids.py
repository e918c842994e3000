#!/usr/bin/env python3
"""Starts the package shardpress_ids, in a checkout or, as shardpress-ids, in an installation."""

import sys
from pathlib import Path

if __name__ == "__main__":
    top = Path(__file__).resolve().parents[1]
    sys.path[:0] = [str(top / "python"), str(top / "lib/shardpress")]
    from shardpress_ids.command import main

    sys.exit(main())
