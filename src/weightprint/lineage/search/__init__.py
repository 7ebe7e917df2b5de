"""Finding the few models in a catalogue that are worth comparing in full."""
