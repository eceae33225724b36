"""PAPRIKA's six games. Code referees two of them; models simulate and judge the other four."""
