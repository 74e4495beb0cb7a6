# One file for both sides:
#   weightsync produce --model PATH --config configs/weightsync.yaml
#   weightsync consume --output FILE --config configs/weightsync.yaml
# Every key is optional; docs/settings.md lists them all.

# A name is private to this user on this host. ipc://PATH and tcp://HOST:PORT also work.
endpoint: my-run

# auto takes the fastest that works with each consumer. One that you name never falls back.
transport: auto

timeout: 30s           # the longest wait without progress
accept_timeout: 10min  # the longest wait for the other side to appear or accept

# A section applies to one role, and beats the keys above.
producer:
  consumers: 1         # how many must commit for an update to succeed
  chunk_size: 64MiB    # the ring takes slots x chunk_size of memory
  slots: 2

consumer:
  cast: false          # true converts floats to each destination's dtype
  timeout: 1min
