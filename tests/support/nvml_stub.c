/* Stands in for libnvidia-ml.so.1, so that the real nvidia-ml-py can run with no GPU.
 *
 * $NVML_STUB is a folder, by default the library's own. Its file `cards` has a line for each device, and is
 * read again at every count:
 *     UUID PARENT MIB NUMA NVLINK_PEER NAME...
 * PARENT is the line of a MIG instance's card, or -1. NVLINK_PEER is a line, -1 for none, or -2 for a switch.
 * A file `xid` holding "LINE XID GPU_INSTANCE" is reported once. A file `lost-UUID` makes that card fail.
 * A file `hang-UUID` holds up calls about that card while it exists. A file `health-UUID` has "RECOVERY_ACTION
 * UNCORRECTED_ECC REMAP_PENDING REMAP_FAILED PCIE_WIDTH". The file `open` exists while NVML is initialised.
 * A card of 0 MIB does not tell its memory. A file `busy` names one process that runs on every card.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
typedef struct { char uuid[64], name[64]; int parent, mib, numa, peer; } Device;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { Device *device; unsigned long long type, data; unsigned gpu_instance, compute_instance; } Event;

static Device devices[64];
static int count;

static const char *path(const char *prefix, const char *name) {
    static __thread char buffer[4096];
    Dl_info library;
    dladdr(devices, &library);
    const char *folder = getenv("NVML_STUB") ?: dirname(strdupa(library.dli_fname));
    snprintf(buffer, sizeof buffer, "%s/%s%s", folder, prefix, name);
    return buffer;
}

static Device *nth(int parent, unsigned n) {
    for (int i = 0; i < count; i++)
        if (devices[i].parent == parent && n-- == 0) return &devices[i];
    return NULL;
}

static int pci(int line, Pci *out) {
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", line);
    return OK;
}

static void hang(Device *d) {
    while (access(path("hang-", d->uuid), F_OK) == 0) usleep(10000);
}

typedef struct { unsigned recovery, ecc, pending, failed, width; } Health;

static Health health(Device *d) {
    Health h = {.width = 16};
    FILE *file = fopen(path("health-", d->uuid), "r");
    if (file && fscanf(file, "%u %u %u %u %u", &h.recovery, &h.ecc, &h.pending, &h.failed, &h.width) != 5) h = (Health){.width = 16};
    if (file) fclose(file);
    return h;
}

int nvmlDeviceGetCount_v2(unsigned *out) {
    FILE *file = fopen(path("", "cards"), "r");
    if (!file) return 9;
    int n = 0;
    /* Other threads may be reading the devices, so each is replaced whole. */
    for (Device d = {0}; fscanf(file, "%63s %d %d %d %d %63[^\n]", d.uuid, &d.parent, &d.mib, &d.numa, &d.peer, d.name) == 6; d = (Device){0}) devices[n++] = d;
    fclose(file);
    count = n;
    for (*out = 0; nth(-1, *out);) ++*out;
    return OK;
}

int nvmlInitWithFlags(unsigned flags) {
    unsigned n;
    FILE *file = fopen(path("", "open"), "w");
    if (file) fclose(file);
    return nvmlDeviceGetCount_v2(&n);
}
int nvmlShutdown(void) { unlink(path("", "open")); return OK; }
const char *nvmlErrorString(int code) { return "stub error"; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) {
    *out = nth(-1, index);
    return !*out ? INVALID : access(path("lost-", (*out)->uuid), F_OK) == 0 ? LOST : OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **out) {
    for (*out = devices; *out < devices + count; ++*out)
        if (!strcmp((*out)->uuid, uuid)) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { snprintf(out, size, "%s", d->uuid); return OK; }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) { snprintf(out, size, "%s", d->name); return OK; }
int nvmlDeviceGetIndex(Device *d, unsigned *out) { *out = d - devices; return OK; }
int nvmlDeviceGetMinorNumber(Device *d, unsigned *out) { *out = 20 - (d - devices); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.95.05"); return OK; }
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) { return pci(d - devices, out); }

int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long *total_free_used) {
    hang(d);
    if (!d->mib) return UNSUPPORTED;
    total_free_used[0] = (unsigned long long)d->mib << 20;
    total_free_used[2] = 512 << 20;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return OK;
}

typedef struct { unsigned pid; unsigned long long time; unsigned cores, memory, encoder, decoder; } Sample;

int nvmlDeviceGetProcessUtilization(Device *d, Sample *out, unsigned *size, unsigned long long since) {
    FILE *file = fopen(path("", "busy"), "r");
    if (!file) return NOT_FOUND;
    *size = 1;
    if (out && fscanf(file, "%u", &out->pid) == 1) out->cores = 37;
    fclose(file);
    return out ? OK : TOO_SMALL;
}

int nvmlDeviceGetUtilizationRates(Device *d, unsigned *out) { out[0] = 37; return d->parent < 0 ? OK : UNSUPPORTED; }
int nvmlDeviceGetMemoryAffinity(Device *d, unsigned size, unsigned long *set, unsigned scope) { *set = 1UL << d->numa; return OK; }
int nvmlDeviceGetTopologyCommonAncestor(Device *a, Device *b, int *level) { *level = a->numa == b->numa ? 30 : 50; return OK; }
int nvmlDeviceGetNvLinkState(Device *d, unsigned link, unsigned *on) { *on = 1; return d->peer != -1 && link < 2 ? OK : INVALID; }
int nvmlDeviceGetNvLinkRemoteDeviceType(Device *d, unsigned link, unsigned *type) { *type = d->peer == -2 ? 2 : 0; return OK; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *d, unsigned link, Pci *out) { return pci(d->peer, out); }

int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *next) {
    *now = *next = 1;
    return nth(d - devices, 0) ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned index, Device **out) { return (*out = nth(d - devices, index)) ? OK : NOT_FOUND; }
int nvmlDeviceGetGpuInstanceId(Device *d, unsigned *out) { *out = d - devices; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *d, unsigned *out) { *out = 0; return OK; }

typedef struct { uint32_t id, scope; int64_t time, latency; int type, result; union { unsigned number; double wide; }; } Field;
int nvmlDeviceGetFieldValues(Device *d, int size, Field *out) {
    out->result = out->id == 230 ? OK : UNSUPPORTED;
    out->type = 1;
    out->number = health(d).recovery;
    return OK;
}
int nvmlDeviceGetTotalEccErrors(Device *d, int type, int counter, unsigned long long *out) { *out = type == 1 ? health(d).ecc : 0; return OK; }
int nvmlDeviceGetRemappedRows(Device *d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *pending = health(d).pending;
    *failed = health(d).failed;
    return OK;
}
int nvmlDeviceGetCurrPcieLinkWidth(Device *d, unsigned *out) { *out = health(d).width; return OK; }
int nvmlDeviceGetMaxPcieLinkWidth(Device *d, unsigned *out) { *out = 16; return OK; }

int nvmlEventSetCreate(void **set) { *set = devices; return OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceRegisterEvents(Device *d, unsigned long long types, void *set) { return OK; }

int nvmlEventSetWait_v2(void *set, Event *out, unsigned milliseconds) {
    FILE *file = fopen(path("", "xid"), "r");
    int line, found = file && fscanf(file, "%d %llu %u\n", &line, &out->data, &out->gpu_instance) == 3;
    if (file) fclose(file);
    if (!found) {
        usleep(milliseconds * 100);
        return TIMEOUT;
    }
    unlink(path("", "xid"));
    out->device = &devices[line];
    out->type = 8;
    return OK;
}

/* Not NVML: writes HAMi-core's shared region, with the compiler working out the offsets. */
typedef struct {
    int32_t pid, host_pid;
    struct { uint64_t context, module, buffer, offset, total, spare[3]; } memory[16];
    uint64_t monitored[16];
    struct { uint64_t decoder, encoder, cores, spare[3]; } load[16];
    int32_t status;
    uint64_t spare[3];
} Slot;

typedef struct {
    int32_t initialised, major, minor, cores_initialised;
    uint32_t owner;
    sem_t lock;
    uint64_t device_count;
    char uuids[16][96];
    uint64_t memory_limit[16], core_limit[16];
    Slot slots[1024];
    int32_t slot_count, limit_cores, recent_kernel, priority;
    int64_t last_kernel;
    uint64_t spare[4];
} Region;

/* Two processes, each using `mib` and 5% of the cores on one device. */
void stub_write_region(const char *file_name, int device, int mib, int recent_kernel, int pid) {
    static Region region;
    region = (Region){.initialised = 19920718, .major = 1, .slot_count = 2, .limit_cores = 1, .recent_kernel = recent_kernel};
    region.last_kernel = time(NULL) - 60;
    for (int i = 0; i < 2; i++) {
        region.slots[i].host_pid = pid + i;
        region.slots[i].memory[device].context = 1;
        region.slots[i].memory[device].module = 2;
        region.slots[i].memory[device].buffer = 3;
        region.slots[i].memory[device].total = (uint64_t)mib << 20;
        region.slots[i].load[device].cores = 5;
    }
    FILE *file = fopen(file_name, "w");
    fwrite(&region, sizeof region, 1, file);
    fclose(file);
}
