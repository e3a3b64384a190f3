"""The `covlib` command. `main` and `arguments` import no third-party library."""
