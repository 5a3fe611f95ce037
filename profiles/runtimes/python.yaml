summary: the standard library, installed packages and multiprocessing
selected_by: /python(3(\.\d+t?)?)?$
commands: [python3]
read:
  - /etc/python3*/**
  - /usr/share/python-wheels/**
  - ~/.local/lib/python3*/**
  - ${prefix}/lib/**
  - ${prefix}/pyvenv.cfg
write:
  # Semaphores, shared memory and the heap of multiprocessing.
  - /dev/shm/{sem.*,psm_*,pym-*}
map:
  - ~/.local/lib/python3*/**
  - ${prefix}/lib/**
  # Extension modules of a venv in the workspace. They load only where the manifest also grants reading.
  - ${workspace}/{.venv,venv,.tox/*}/lib/**
