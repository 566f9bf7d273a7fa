/* A clock of the processor time that threads spend holding Python's GIL. gil.py builds and preloads it.

CPython signals one condition variable whenever a thread takes the GIL, and another whenever it drops it. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

static pthread_cond_t *dropping, *taking;
static __thread pthread_cond_t *last;
static __thread int learning;
static __thread double taken_at;
static double seconds;
static long turns;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* ctypes drops the GIL just before this call, and takes it just after. */
void start(void) { dropping = last, learning = 1; }
double held_seconds(void) { return seconds; }
long held_turns(void) { return turns; }

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    if (!real && !(real = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2")))
        real = dlsym(RTLD_NEXT, "pthread_cond_signal");
    if (learning) taking = condition, learning = 0;
    if (condition == dropping && taken_at) seconds += now() - taken_at, turns++; /* under the GIL's own mutex */
    int result = real(last = condition);
    if (condition == taking) taken_at = now();
    return result;
}
