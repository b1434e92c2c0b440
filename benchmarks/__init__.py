from .environment import configure_environment

configure_environment()  # before torch is imported, because libraries read their variables once
