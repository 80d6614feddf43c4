"""Where outputs are allocated, and how they leave a worker.

On Linux, `Collate` and `default_collate` send their outputs from a worker in shared-memory buffers
that are reused. With the environment variable `PADCOLLATE_REUSE_MEMORY=0`, each batch gets new
shared memory, as it does on other systems, and even small batches are slower.

**How a tensor is sent**

- One of up to 512 KiB is copied through a block of 1 MiB, which the batch's small tensors share. On
  Linux, such blocks take no room in `/dev/shm`. You receive an ordinary tensor, which holds no
  shared memory or file descriptor.
- A larger one has a buffer of its own, and you receive a tensor in shared memory.
- A tensor goes through the workers' pipe only if it has 64 bytes or less, or if the worker can get
  no shared memory or file descriptor for it. Anything that is not a tensor always does, as in
  torch. The pipe must stay nearly empty, since a worker that is waiting to write to it cannot exit.

If you wrap `Collate` in your own collate function, that function may compute on the output, modify
it in place, keep it or discard it. Views of an output over 512 KiB are sent just as quickly. A new
tensor, or a view of a smaller output, is sent in torch's usual way.

**When a buffer is reused**

A buffer is reused only when nothing in the worker or the main process refers to it: no tensor,
view, NumPy array or tensor saved for backward. A buffer that is in use when the process forks, or
that is sent on to another process, is never reused. Two cautions apply, as they do to torch's own
batches:

- A raw `data_ptr()` does not keep the memory alive.
- Receiving a batch may need a reply from its worker. If you pass batches through a queue of your
  own, read them while the worker is alive. The loader's `timeout` may not fire if a worker hangs
  while holding the GIL.

**Memory use**

- In steady state, a worker holds at most `prefetch_factor + 3` buffers for each large field. The
  buffers grow and shrink with the batches.
- An idle worker frees its spare buffers after 5 s, as between epochs, or after 30 s if one of its
  batches is still unread.
- If you keep a batch, its buffer soon shrinks to the batch's own size. Each kept buffer holds a
  file descriptor, until a quarter of `ulimit -n` is in use. Further batches hold none, and are
  copied if you send them to another process.
- Once the loader and its batches are deleted, or the job gets `kill -9`, nothing stays mapped and
  nothing is left in `/dev/shm`.
- A loader keeps buffers only while twice their size stays free in `/dev/shm`, and it monitors the
  free space in case other processes fill it. Before a worker raises an error for lack of space, all
  your workers release their spare buffers.

**Threads and sockets**

Each worker runs one extra thread, and the main process runs one extra thread per worker. They
communicate through a Unix socket when a buffer is created or released. The socket accepts only
processes of the same user, and root. If a sandbox refuses it, the worker does without reuse, or you
get an error that tells you to turn reuse off.
"""
