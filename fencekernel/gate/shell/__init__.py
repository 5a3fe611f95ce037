"""Works out which files, programs and hosts a shell command uses, without running it."""
