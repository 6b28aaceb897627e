"""CKPD-FSCIL: teach a pretrained model new classes from a few images without forgetting the old ones."""
