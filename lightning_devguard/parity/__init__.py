"""Does the file, reloaded on the CPU in a new process, give the model that was validated?"""
