from ckpd_fast.config.schema import Config

__all__ = ["Config"]
