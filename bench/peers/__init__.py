"""Times switchglu beside other libraries' expert layers. README.md here has the method."""
