"""Router health and the MoE loss terms."""
