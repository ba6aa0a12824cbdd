/* `program CHECK` uses two nets, one.o and two.o, as a larger program would. It says on which line a check failed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "one.h"
#include "two.h"

#define CHECK(condition) ((condition) ? (void)0 : (void)(printf("line %d\n", __LINE__), exit(1)))

static float input[ONE_INPUT_0_SIZE], expected[ONE_OUTPUT_0_CAPACITY], other[TWO_OUTPUT_0_CAPACITY];
static const float *inputs[] = {input};

static long status_of(const char *field) {
    char line[256];
    long value = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) value = atol(line + strlen(field));
    fclose(file);
    CHECK(value >= 0);
    return value;
}

/* A joined thread is counted until the kernel has cleared it away. */
static int has_threads(long count) {
    for (int tries = 0; tries < 1000 && status_of("Threads:") != count; tries++) usleep(1000);
    return status_of("Threads:") == count;
}

static int run_one(one *net) {
    float found[ONE_OUTPUT_0_CAPACITY], *outputs[] = {found};
    int status = one_run(net, inputs, outputs);
    CHECK(status || !memcmp(found, expected, sizeof found));
    return status;
}

static void cycle(int times) {
    for (int i = 0; i < times; i++) {
        one *net = one_create(4);
        CHECK(net && !run_one(net));
        /* Now and then its workers are asleep when it ends. */
        if (i % 100 == 0) usleep(20000);
        one_destroy(net);
    }
}

static void leaks(void) {
    cycle(10);
    long size = status_of("VmSize:"), resident = status_of("RssAnon:");
    cycle(1000);
    CHECK(status_of("VmSize:") == size && status_of("RssAnon:") <= resident + 16 && has_threads(1));
}

static void threads(void) {
    const int asked[] = {1, 3, 1000}, given[] = {1, 3, ONE_MAX_THREADS};
    for (int i = 0; i < 3; i++) {
        one *net = one_create(asked[i]);
        CHECK(has_threads(given[i]) && !run_one(net));
        one_destroy(net);
    }
    cpu_set_t cores;
    CHECK(!sched_getaffinity(0, sizeof cores, &cores));
    one *net = one_create(0);
    CHECK(has_threads(CPU_COUNT(&cores) < ONE_MAX_THREADS ? CPU_COUNT(&cores) : ONE_MAX_THREADS));
    one_destroy(net);
}

static void *run_own(void *unused) {
    one *first = one_create(2);
    two *second = two_create(2);
    float found[TWO_OUTPUT_0_CAPACITY], *outputs[] = {found};
    for (int i = 0; i < 200; i++)
        CHECK(!run_one(first) && !two_run(second, inputs, outputs) && !memcmp(found, other, sizeof found));
    one_destroy(first);
    two_destroy(second);
    return unused;
}

static void *run_shared(void *net) {
    for (int i = 0; i < 2000; i++) {
        int status = run_one((one *)net);
        CHECK(!status || status == ONE_BUSY);
    }
    return NULL;
}

static void in_two_threads(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, work, argument));
    work(argument);
    pthread_join(thread, NULL);
}

static void together(void) {
    one *net = one_create(2);
    in_two_threads(run_own, NULL);
    in_two_threads(run_shared, net);
    one_destroy(net);
}

static void arguments(void) {
    one *net = one_create(2);
    const float *no_input[] = {NULL};
    float *no_output[] = {NULL};
    CHECK(one_output_count(net, 0) == 0 && !run_one(net) && one_output_count(net, 0) == ONE_OUTPUT_0_CAPACITY);
    CHECK(one_output_count(net, -1) == 0 && one_output_count(net, 1) == 0 && one_output_count(NULL, 0) == 0);
    CHECK(one_run(NULL, inputs, no_output) == ONE_NULL_ARGUMENT && one_run(net, NULL, no_output) == ONE_NULL_ARGUMENT);
    CHECK(one_run(net, inputs, NULL) == ONE_NULL_ARGUMENT && one_run(net, no_input, no_output) == ONE_NULL_ARGUMENT);
    CHECK(!one_run(net, inputs, no_output) && one_output_count(net, 0) == 0 && !run_one(net));
    one_destroy(net);
    one_destroy(NULL);
}

/* With ever more room, first the instance's memory is refused, then the stacks of fewer and fewer threads. */
static void shortage(void) {
    struct rlimit limit;
    int failures = 0;
    one *net = NULL;
    CHECK(!getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = (rlim_t)status_of("VmSize:") * 1024;
    for (; !net && failures < 1000; failures++, limit.rlim_cur += 1 << 20) {
        CHECK(!setrlimit(RLIMIT_AS, &limit));
        net = one_create(4);
        CHECK(has_threads(net ? 4 : 1));
    }
    CHECK(failures > 4 && net && !run_one(net));
    one_destroy(net);
}

static void ignore(int number) { (void)number; }

static void signals(void) {
    struct sigaction action;
    sigset_t blocked;
    memset(&action, 0, sizeof action);
    action.sa_handler = ignore;
    sigaction(SIGUSR1, &action, NULL);
    one *net = one_create(2);
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    for (int i = 0; i < 20; i++) {
        usleep(5000);
        kill(getpid(), SIGUSR1);
        CHECK(!run_one(net));
    }
    one_destroy(net);
    CHECK(has_threads(1));
}

int main(int argc, char **argv) {
    const char *names[] = {"leaks", "threads", "together", "arguments", "shortage", "signals"};
    void (*checks[])(void) = {leaks, threads, together, arguments, shortage, signals};
    float *first[] = {expected}, *second[] = {other};
    one *a = one_create(1);
    two *b = two_create(1);
    for (int i = 0; i < ONE_INPUT_0_SIZE; i++) input[i] = (float)(i % 17) - 8;
    CHECK(argc == 2 && !one_run(a, inputs, first) && !two_run(b, inputs, second) && expected[0] != other[0]);
    one_destroy(a);
    two_destroy(b);
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (!strcmp(argv[1], names[i])) return checks[i](), 0;
    return 2;
}
