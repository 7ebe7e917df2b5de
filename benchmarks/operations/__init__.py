"""Whether `explain` names what real tools did to real models."""
