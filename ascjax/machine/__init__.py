"""The machine and the process: backends, devices, hosts, memory and caches."""
