from ckpd_fast.config.loading import load_config, preset_names

__all__ = ["load_config", "preset_names"]
