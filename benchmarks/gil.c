// Preloaded into Python, it adds up the time for which any thread holds the GIL. See gil.py.
//
// CPython signals one condition variable as it takes the GIL and another as it drops it. It holds
// the GIL's own mutex both times, so the totals need no lock.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

void *signalled_on_take, *signalled_on_drop;
double takes, cpu_seconds, wall_seconds;

static __thread void *last;
static __thread double cpu_at_take, wall_at_take;

static double now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

void *last_signalled(void) { return last; }

int pthread_cond_signal(pthread_cond_t *condition) {
  static int (*real)(pthread_cond_t *);
  if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_signal");
  last = condition;
  if (condition == signalled_on_take) {
    takes++;
    wall_at_take = now(CLOCK_MONOTONIC);
    cpu_at_take = now(CLOCK_THREAD_CPUTIME_ID);
  } else if (condition == signalled_on_drop && wall_at_take) {
    cpu_seconds += now(CLOCK_THREAD_CPUTIME_ID) - cpu_at_take;
    wall_seconds += now(CLOCK_MONOTONIC) - wall_at_take;
    wall_at_take = 0;
  }
  return real(condition);
}
