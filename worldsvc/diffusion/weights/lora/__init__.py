"""LoRAs for one-shot models. Every tensor of a file is applied, or the file is refused with the tensor's name."""
