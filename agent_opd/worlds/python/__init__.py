"""Problems to solve with a Python interpreter: their files, their marking and the interpreter."""
