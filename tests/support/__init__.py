"""What the tests share: the float64 reference, the accuracy rule, guard bands and test inputs."""
