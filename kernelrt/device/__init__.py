"""The built-in devices. Each registers through the `kernelrt.devices` entry point, as any other would."""
