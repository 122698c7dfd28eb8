"""What is trained rather than derived: students, samplers and unrolled nets."""
