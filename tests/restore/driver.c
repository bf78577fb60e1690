/* Stands in for libcuda.so.1. A copy reads its source only when something waits for it, and
 * whatever the driver's documentation forbids is refused and noted as a fault.
 *
 * A device address is a host address with DEVICE_BIT set, so the CPU cannot use one by mistake. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_BIT (1ull << 62)
#define DEVICES 2
#define MOST 4096

enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713,
};

typedef struct { int retained; } Context;
typedef struct { uint64_t start, size; Context *context; } Range;
typedef struct Copy { uint64_t to; const char *from; size_t size; struct Copy *next; } Copy;

/* A stream or an event. None is freed, so that a destroyed one is recognized. */
typedef struct Handle {
    enum { STREAM = 1, EVENT } kind;
    int is_destroyed;
    Context *context;
    Copy *first, *last;
    /* A stream's counts of copies. An event follows the first `started` copies of `stream`. */
    uint64_t started, finished;
    struct Handle *stream, *next;
} Handle;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Context contexts[DEVICES];
static Range pinned[MOST], allocated[MOST];
static Handle *handles;
static int is_initialized, allocations;
static char failing[64];
static int failing_after;
static __thread Context *stack[16];
static __thread int depth;

/* The tests read these, and set `spoils`, which flips a bit in each copy. */
char fault[256];
int64_t spoils, failures, registrations, pinned_bytes, copied_bytes, running_copies, most_running,
    live_handles, retained, pushed;

static int refuse(const char *call, const char *why, int status) {
    if (!fault[0]) snprintf(fault, sizeof fault, "%s: %s", call, why);
    return status;
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&mutex); }

#define REQUIRE(condition, status) if (!(condition)) return refuse(__func__, #condition, status)
#define LOCK __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define CALL LOCK; if (!strcmp(failing, __func__) && !failing_after--) return failures++, OUT_OF_MEMORY
#define CURRENT stack[depth - 1]
#define IN_CONTEXT CALL; REQUIRE(depth && CURRENT->retained, INVALID_CONTEXT)
#define LIVE(handle, its_kind) \
    REQUIRE(handle && handle->kind == its_kind && !handle->is_destroyed, INVALID_HANDLE); \
    REQUIRE(handle->context == CURRENT, INVALID_HANDLE)

static int holds(Range *ranges, int count, uint64_t start, uint64_t size, Context *context) {
    for (Range *r = ranges; r < ranges + count; r++)
        if (r->context == context && r->start <= start && start + size <= r->start + r->size) return 1;
    return 0;
}

static int is_mapped(const void *start, size_t size) {
    uintptr_t in_page = (uintptr_t)start % 4096;
    return !msync((char *)start - in_page, size + in_page, MS_ASYNC);
}

static void finish(Handle *stream, uint64_t count) {
    for (; stream->finished < count; stream->finished++, running_copies--) {
        Copy *copy = stream->first;
        char *to = (char *)(copy->to & ~DEVICE_BIT);
        if (!holds(pinned, registrations, (uint64_t)copy->from, copy->size, stream->context))
            refuse("a copy", "its source was unregistered while it ran", 0);
        else if (!is_mapped(copy->from, copy->size))
            refuse("a copy", "its source was freed while it ran", 0);
        else
            memcpy(to, copy->from, copy->size), *to ^= spoils, copied_bytes += copy->size;
        stream->first = copy->next;
        free(copy);
    }
}

static void finish_all(Context *context) {
    for (Handle *each = handles; each; each = each->next)
        if (each->kind == STREAM && each->context == context) finish(each, each->started);
}

static int create(Handle **out, int kind) {
    *out = calloc(1, sizeof **out);
    **out = (Handle){.kind = kind, .context = CURRENT, .next = handles};
    return handles = *out, live_handles++, 0;
}

/* What torch does in a real process, and what the tests ask for. */

void allocate(int device, uint64_t start, uint64_t size) {
    LOCK;
    if (holds(allocated, allocations, start, size, &contexts[device])) return;
    if (allocations == MOST) abort();
    allocated[allocations++] = (Range){start, size, &contexts[device]};
}

void synchronize(int device) { LOCK; finish_all(&contexts[device]); }

void fail(const char *call, int after) {
    LOCK;
    snprintf(failing, sizeof failing, "%s", call), failing_after = after;
}

int is_pinned_memory_mapped(void) {
    LOCK;
    for (Range *r = pinned; r < pinned + registrations; r++)
        if (r->context && !is_mapped((void *)r->start, r->size)) return 0;
    return 1;
}

/* The driver's interface. */

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuInit(unsigned flags) {
    CALL;
    REQUIRE(flags == 0, INVALID_VALUE);
    return is_initialized = 1, 0;
}

/* A device's handle is not its ordinal, so that a caller cannot mistake one for the other. */
int cuDeviceGet(int *device, int ordinal) {
    CALL;
    REQUIRE(is_initialized, NOT_INITIALIZED);
    REQUIRE(0 <= ordinal && ordinal < DEVICES, INVALID_DEVICE);
    return *device = 100 + ordinal, 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    CALL;
    REQUIRE(100 <= device && device < 100 + DEVICES, INVALID_DEVICE);
    *context = &contexts[device - 100];
    return (*context)->retained++, retained++, 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    CALL;
    REQUIRE(100 <= device && device < 100 + DEVICES, INVALID_DEVICE);
    REQUIRE(contexts[device - 100].retained, INVALID_CONTEXT);
    return contexts[device - 100].retained--, retained--, 0;
}

int cuCtxPushCurrent_v2(Context *context) {
    CALL;
    REQUIRE(contexts <= context && context < contexts + DEVICES, INVALID_CONTEXT);
    REQUIRE(context->retained && depth < 16, INVALID_CONTEXT);
    return stack[depth++] = context, pushed++, 0;
}

int cuCtxPopCurrent_v2(Context **context) {
    IN_CONTEXT;
    return *context = stack[--depth], pushed--, 0;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    return finish_all(CURRENT), 0;
}

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
    IN_CONTEXT;
    uint64_t start = (uint64_t)address;
    REQUIRE(size && flags < 16 && is_mapped(address, size) && registrations < MOST, INVALID_VALUE);
    for (Range *r = pinned; r < pinned + registrations; r++)
        REQUIRE(!r->context || start + size <= r->start || r->start + r->size <= start,
                ALREADY_REGISTERED);
    return pinned[registrations++] = (Range){start, size, CURRENT}, pinned_bytes += size, 0;
}

int cuMemHostUnregister(void *address) {
    IN_CONTEXT;
    Range *r = pinned, *end = pinned + registrations;
    while (r < end && !(r->context && r->start == (uint64_t)address)) r++;
    REQUIRE(r < end, NOT_REGISTERED);
    REQUIRE(is_mapped(address, r->size), INVALID_VALUE);
    return r->context = NULL, pinned_bytes -= r->size, 0;
}

int cuStreamCreate(Handle **stream, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags < 2, INVALID_VALUE);
    return create(stream, STREAM);
}

int cuEventCreate(Handle **event, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags < 4, INVALID_VALUE);
    return create(event, EVENT);
}

/* Its copies stay queued, as they do on a device. */
int cuStreamDestroy_v2(Handle *stream) {
    IN_CONTEXT;
    LIVE(stream, STREAM);
    return stream->is_destroyed = 1, live_handles--, 0;
}

int cuEventDestroy_v2(Handle *event) {
    IN_CONTEXT;
    LIVE(event, EVENT);
    return event->is_destroyed = 1, live_handles--, 0;
}

int cuEventRecord(Handle *event, Handle *stream) {
    IN_CONTEXT;
    LIVE(event, EVENT);
    LIVE(stream, STREAM);
    return event->stream = stream, event->started = stream->started, 0;
}

int cuEventSynchronize(Handle *event) {
    IN_CONTEXT;
    LIVE(event, EVENT);
    if (event->stream) finish(event->stream, event->started);
    return 0;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, Handle *stream) {
    IN_CONTEXT;
    LIVE(stream, STREAM);
    REQUIRE(size && holds(allocated, allocations, to, size, CURRENT), INVALID_VALUE);
    REQUIRE(holds(pinned, registrations, (uint64_t)from, size, CURRENT), INVALID_VALUE);
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){to, from, size, NULL};
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    if (++running_copies > most_running) most_running = running_copies;
    return stream->started++, 0;
}
