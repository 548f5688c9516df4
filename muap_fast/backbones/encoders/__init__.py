"""Encoders of one modality, for --text-backbone and --image-backbone. `pair.py` joins two into a backbone."""
