"""Finding which tensor of one model stands for which tensor of another."""
