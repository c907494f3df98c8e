"""What the tests share: the float64 reference, the tolerance, guard bands and test inputs."""
