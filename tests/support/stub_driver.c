/* A stub CUDA driver. Device memory is host memory; launches are counted and compute nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef void *P; static __thread P stack[64]; static __thread int depth; static __thread int capturing;
long launch_count, graph_launch_count, sync_count, alloc_count;
#define CTX ((P)0x1000)
#define NEW calloc(1, 64)
static int return_success(void) { return 0; }
int cuInit(int f) { return 0; }
int cuDriverGetVersion(int *v) { *v = 13000; return 0; }
int cuDeviceGetCount(int *n) { *n = 1; return 0; }
int cuDeviceGet(int *d, int i) { *d = 0; return 0; }
int cuDeviceGetName(char *s, int n, int d) { strcpy(s, "stub"); return 0; }
int cuDeviceGetUuid(char *u, int d) { memset(u, 1, 16); return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) { *v = a == 75 ? 9 : a == 76 ? 0 : a == 10 ? 32 : a == 115 ? 0 : 1024; return 0; }
int cuDevicePrimaryCtxRetain(P *c, int d) { *c = CTX; return 0; }
int cuCtxGetCurrent(P *c) { *c = depth ? stack[depth - 1] : 0; return 0; }
int cuCtxSetCurrent(P c) { if (!depth) depth = 1; stack[depth - 1] = c; return 0; }
int cuCtxPushCurrent(P c) { stack[depth++] = c; return 0; }
int cuCtxPopCurrent(P *c) { if (c) *c = stack[depth - 1]; depth--; return 0; }
int cuCtxGetDevice(int *d) { *d = 0; return depth ? 0 : 201; }
int cuMemGetInfo(size_t *f, size_t *t) { *f = *t = 1UL << 34; return 0; }
int cuMemAlloc(P *p, size_t n) { if (!depth) return 201; alloc_count++; *p = calloc(1, n); return n ? 0 : 1; }
int cuMemsetD8Async(P p, unsigned char v, size_t n) { memset(p, v, n); return 0; }
int cuMemFree(P p) { free(p); return 0; }
#define COPY(name) int name(P a, P b, size_t n) { memcpy(a, b, n); return 0; }
COPY(cuMemcpyHtoD) COPY(cuMemcpyDtoH) COPY(cuMemcpyDtoD) COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyDtoHAsync) COPY(cuMemcpyDtoDAsync) COPY(cuMemcpyAsync)
#define MAKE(name) int name(P *h) { *h = NEW; return 0; }
MAKE(cuStreamCreate) MAKE(cuStreamCreateWithPriority) MAKE(cuEventCreate) MAKE(cuLibraryLoadData) MAKE(cuModuleLoadData) MAKE(cuModuleLoadDataEx)
MAKE(cuLibraryGetKernel) MAKE(cuModuleGetFunction) MAKE(cuKernelGetFunction) MAKE(cuLibraryGetModule) MAKE(cuGraphCreate) MAKE(cuUserObjectCreate) MAKE(cuGraphClone)
int cuGraphInstantiateWithParams(P *h, P g, int *params) { *h = NEW; params[6] = 0; return 0; }
int cuStreamGetCtx(P s, P *c) { *c = CTX; return 0; }
int cuStreamSynchronize(P s) { sync_count++; return 0; }
int cuFuncGetAttribute(int *v) { *v = 1024; return 0; }
int cuKernelGetAttribute(int *v) { *v = 1024; return 0; }
int cuStreamBeginCapture(void) { capturing = 1; return 0; }
int cuStreamEndCapture(P s, P *g) { capturing = 0; *g = NEW; return 0; }
int cuStreamGetCaptureInfo(P s, int *status, uint64_t *id, P *graph, P *deps, P *edges, size_t *n) {
    *status = capturing; if (id) *id = 1; if (graph) *graph = NEW; if (deps) *deps = 0; if (edges) *edges = 0; if (n) *n = 0; return 0; }
int cuLaunchKernel(void) { launch_count++; return depth ? 0 : 201; }
int cuLaunchKernelEx(void) { launch_count++; return depth ? 0 : 201; }
int cuGraphLaunch(void) { graph_launch_count++; return 0; }
int cuGetErrorName(int e, const char **s) { *s = "STUB_ERROR"; return 0; }
int cuGetErrorString(int e, const char **s) { *s = "stub error"; return 0; }
int cuGetProcAddress_v2(const char *name, P *f, int version, uint64_t flags, int *status) {
    P symbol = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); *f = symbol ? symbol : (P)return_success; if (status) *status = 0; return 0; }
