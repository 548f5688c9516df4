// A mock of the CUDA runtime, which is preloaded so that torch finds one GPU. Its memory is host memory, and
// tests/support/emulated_gpu computes its kernels. Work runs when it is queued, but counts as complete only once the
// host has waited for it. Vector clocks therefore find races between streams. All threads share the host's clock, so
// one thread's wait can hide another's race.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda_runtime_api.h"

#define DEVICE_BYTES (80ull << 30)
#define ARENA_BYTES (1ull << 38)  // of addresses for each kind of memory. None is reused.
#define BLOCK_BYTES 512           // the alignment of torch's allocator
#define PAGE_BYTES 4096
#define MAX_STREAMS 160
#define READER_COUNT 3
#define CAPTURE_WAIT_MESSAGE "a capture waits for the device"
#define POISON_BYTE 0xff  // Floats become NaN, and integers -1.

typedef struct {
  uint32_t times[MAX_STREAMS];  // for each stream, the number of its operations that precede this point
} Clock;

typedef struct {
  uint32_t stream, time;
} Access;

typedef struct {
  Access write, reads[READER_COUNT];
} BlockHistory;

// An asynchronous copy to or from pinned memory that the host hasn't waited for.
typedef struct PendingCopy {
  struct PendingCopy* next;
  Access access;
  int is_download;
  char* host_address;
  size_t size;
  char bytes[];
} PendingCopy;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Clock host_clock, stream_clocks[MAX_STREAMS];
static unsigned long long capture_ids[MAX_STREAMS], capture_count;  // An id is 0 while the stream isn't capturing.
static uintptr_t stream_count = 3;  // The first three handles stand for the default streams.
static char *device_arena, *pinned_arena;
static size_t device_offset, pinned_offset;
static BlockHistory* histories;
static PendingCopy* pending_copies;  // from the oldest on
static __thread int is_thread_capturing;
static __thread cudaError_t last_error;

static void unlock_mutex(int* unused) { pthread_mutex_unlock(&mutex); }
#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock_mutex))) int lock_guard = pthread_mutex_lock(&mutex)

static void* reserve_addresses(size_t size) {
  void* address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    perror("mock runtime: it needs an unlimited address space, and memory overcommit");
    exit(EXIT_FAILURE);
  }
  return address;
}

__attribute__((constructor)) static void create_arenas(void) {
  device_arena = reserve_addresses(ARENA_BYTES);
  pinned_arena = reserve_addresses(ARENA_BYTES);
  histories = reserve_addresses(ARENA_BYTES / BLOCK_BYTES * sizeof(BlockHistory));
}

static int is_in_arena(const char* arena, const void* address) {
  return (size_t)((char*)address - arena) < ARENA_BYTES;
}

static cudaError_t report_error(cudaError_t error, const char* message) {
  fprintf(stderr, "mock runtime: %s\n", message);
  return last_error = error;
}

// Clocks

static void join_clocks(Clock* clock, const Clock* other) {
  for (uintptr_t index = 0; index < stream_count; ++index) {
    if (clock->times[index] < other->times[index]) clock->times[index] = other->times[index];
  }
}

static int is_before(Access access, const Clock* clock) { return access.time <= clock->times[access.stream]; }

static Access start_operation(cudaStream_t stream) {
  Clock* clock = &stream_clocks[(uintptr_t)stream];
  join_clocks(clock, &host_clock);
  return (Access){(uintptr_t)stream, ++clock->times[(uintptr_t)stream]};
}

static int record_access(Access access, const void* address, size_t size, int is_write) {
  const Clock* clock = &stream_clocks[access.stream];
  size_t offset = (char*)address - device_arena;
  int is_ordered = 1;
  for (size_t block = offset / BLOCK_BYTES; size && block <= (offset + size - 1) / BLOCK_BYTES; ++block) {
    BlockHistory* history = &histories[block];
    is_ordered &= is_before(history->write, clock);
    if (is_write) {
      for (int index = 0; index < READER_COUNT; ++index) is_ordered &= is_before(history->reads[index], clock);
      *history = (BlockHistory){access};
    } else {
      int index = 0;
      while (index < READER_COUNT - 1 && !is_before(history->reads[index], clock)) ++index;
      history->reads[index] = access;
    }
  }
  return is_ordered;
}

// Records a kernel's access to device memory. Returns 0 if it races with another stream, or the memory is freed.
int mock_record_access(cudaStream_t stream, const void* address, size_t size, int is_write) {
  LOCK_UNTIL_RETURN;
  return record_access(start_operation(stream), address, size, is_write);
}

static cudaError_t wait_for_clock(const Clock* clock) {
  if (is_thread_capturing) return report_error(cudaErrorStreamCaptureUnsupported, CAPTURE_WAIT_MESSAGE);
  cudaError_t error = cudaSuccess;
  join_clocks(&host_clock, clock);
  for (PendingCopy **link = &pending_copies, *copy; (copy = *link);) {
    if (!is_before(copy->access, &host_clock)) {
      link = &copy->next;
      continue;
    }
    if (copy->is_download) {
      memcpy(copy->host_address, copy->bytes, copy->size);
    } else if (memcmp(copy->host_address, copy->bytes, copy->size)) {
      error = report_error(cudaErrorIllegalState, "the host overwrote pinned memory before its copy was complete");
    }
    *link = copy->next;
    free(copy);
  }
  return error;
}

// The device

#define DEFINE_NO_OP(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define DEFINE_GETTER(name, value, ...) \
  cudaError_t name(__VA_ARGS__) {       \
    *result = value;                    \
    return cudaSuccess;                 \
  }

DEFINE_NO_OP(cudaSetDevice, int device)
DEFINE_NO_OP(cudaProfilerStart, void)
DEFINE_NO_OP(cudaProfilerStop, void)
DEFINE_GETTER(cudaGetDevice, 0, int* result)
DEFINE_GETTER(cudaGetDeviceCount, 1, int* result)
DEFINE_GETTER(cudaDriverGetVersion, 99000, int* result)
DEFINE_GETTER(cudaDeviceGetAttribute, 0, int* result, enum cudaDeviceAttr attribute, int device)

// A function of the driver, which torch calls without the runtime.
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *is_active = 1;
  return 0;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){.name = "Emulated GPU",
                                        .major = 9,
                                        .totalGlobalMem = DEVICE_BYTES,
                                        .multiProcessorCount = 132,
                                        .sharedMemPerBlockOptin = 227 << 10,
                                        .warpSize = 32};
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(void** kernel, const void* function) {
  return report_error(cudaErrorNotSupported, "a kernel was launched that the emulator doesn't replace");
}

// Memory

static cudaError_t allocate_in_arena(char* arena, size_t* offset, void** address, size_t size) {
  LOCK_UNTIL_RETURN;
  if (size > DEVICE_BYTES || *offset + size > ARENA_BYTES / 2) return last_error = cudaErrorMemoryAllocation;
  *(size_t*)(arena + *offset) = size;  // A page before each allocation holds its size.
  *address = memset(arena + *offset + PAGE_BYTES, POISON_BYTE, size);
  *offset += (size / PAGE_BYTES + 2) * PAGE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  return allocate_in_arena(device_arena, &device_offset, address, size);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  return allocate_in_arena(pinned_arena, &pinned_offset, address, size);
}

cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  cudaError_t error = cudaDeviceSynchronize();
  LOCK_UNTIL_RETURN;
  size_t size = *(size_t*)((char*)address - PAGE_BYTES);
  // No later access is ordered after a write at the last time, so each one is reported.
  if (is_in_arena(device_arena, address)) record_access((Access){0, UINT32_MAX}, address, size, 1);
  madvise((char*)address - PAGE_BYTES, PAGE_BYTES + size, MADV_DONTNEED);
  return error;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* address) {
  attributes->device = 0;
  attributes->type = is_in_arena(pinned_arena, address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (is_in_arena(device_arena, address)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

static void add_pending_copy(Access access, int is_download, void* host_address, const void* source, size_t size) {
  PendingCopy* copy = malloc(sizeof *copy + size);
  *copy = (PendingCopy){NULL, access, is_download, host_address, size};
  memcpy(copy->bytes, source, size);
  PendingCopy** link = &pending_copies;
  while (*link) link = &(*link)->next;
  *link = copy;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  LOCK_UNTIL_RETURN;
  if (capture_ids[(uintptr_t)stream]) return report_error(cudaErrorNotSupported, "a capture copies host memory");
  Access access = start_operation(stream);
  int is_ordered = 1;
  if (is_in_arena(device_arena, source)) is_ordered &= record_access(access, source, size, 0);
  if (is_in_arena(device_arena, target)) is_ordered &= record_access(access, target, size, 1);
  if (!is_ordered) return report_error(cudaErrorIllegalState, "a copy races with an access on another stream");
  if (is_in_arena(pinned_arena, target)) {
    add_pending_copy(access, 1, target, source, size);
    memset(target, POISON_BYTE, size);
    return cudaSuccess;
  }
  if (is_in_arena(pinned_arena, source)) add_pending_copy(access, 0, (void*)source, source, size);
  memcpy(target, source, size);
  return is_in_arena(device_arena, target) ? cudaSuccess : wait_for_clock(&stream_clocks[(uintptr_t)stream]);
}

// Streams and events. An event's handle is the address of its clock.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  LOCK_UNTIL_RETURN;
  if (stream_count == MAX_STREAMS) return report_error(cudaErrorNotSupported, "more than MAX_STREAMS streams");
  *stream = (cudaStream_t)stream_count++;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  LOCK_UNTIL_RETURN;
  if (capture_ids[(uintptr_t)stream]) return report_error(cudaErrorStreamCaptureUnsupported, CAPTURE_WAIT_MESSAGE);
  return wait_for_clock(&stream_clocks[(uintptr_t)stream]);
}

cudaError_t cudaDeviceSynchronize(void) {
  LOCK_UNTIL_RETURN;
  Clock clock = {0};
  for (uintptr_t index = 0; index < stream_count; ++index) join_clocks(&clock, &stream_clocks[index]);
  return wait_for_clock(&clock);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  LOCK_UNTIL_RETURN;
  join_clocks(&stream_clocks[(uintptr_t)stream], (Clock*)event);
  return cudaSuccess;
}

DEFINE_GETTER(cudaEventCreateWithFlags, calloc(1, sizeof(Clock)), cudaEvent_t* result, unsigned flags)

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCK_UNTIL_RETURN;
  start_operation(stream);
  *(Clock*)event = stream_clocks[(uintptr_t)stream];
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCK_UNTIL_RETURN;
  return wait_for_clock((Clock*)event);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCK_UNTIL_RETURN;
  for (uintptr_t index = 0; index < stream_count; ++index) {
    if (((Clock*)event)->times[index] > host_clock.times[index]) return cudaErrorNotReady;
  }
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1;
  return cudaEventQuery(end);
}

// Graphs. Their kernels are recorded and replayed in Python, so a graph is only a handle here.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  LOCK_UNTIL_RETURN;
  capture_ids[(uintptr_t)stream] = ++capture_count;
  is_thread_capturing = 1;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = (cudaGraph_t)capture_ids[(uintptr_t)stream];
  capture_ids[(uintptr_t)stream] = is_thread_capturing = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = capture_ids[(uintptr_t)stream] ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edge_data, size_t* dependency_count) {
  if (id) *id = capture_ids[(uintptr_t)stream];
  if (graph) *graph = (cudaGraph_t)capture_ids[(uintptr_t)stream];
  return cudaStreamIsCapturing(stream, status);
}

DEFINE_GETTER(cudaGraphGetNodes, 1, cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* result)
DEFINE_GETTER(cudaGraphInstantiateWithFlags, (cudaGraphExec_t)graph, cudaGraphExec_t* result, cudaGraph_t graph,
              unsigned long long flags)
DEFINE_NO_OP(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode* mode)
DEFINE_NO_OP(cudaGraphLaunch, cudaGraphExec_t graph, cudaStream_t stream)
DEFINE_NO_OP(cudaGraphDestroy, cudaGraph_t graph)
DEFINE_NO_OP(cudaGraphExecDestroy, cudaGraphExec_t graph)
