"""What trains and travels beside the adapters: new heads, new tokens, and other whole weights."""
