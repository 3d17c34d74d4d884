"""Turn a measured difference into findings, each with its cause and a fix."""
