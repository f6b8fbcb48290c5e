# Also loads the plugin where trueup is not installed. Its entry point has the same name, so it never loads twice.
pytest_plugins = ["trueup.plugin"]
