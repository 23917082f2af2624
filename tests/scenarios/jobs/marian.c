/* A trainer with no Python in it, which stops at its first validation.
 * Usage: marian script COMMAND | marian prefetcher. After a restart it runs to its end. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *prefetch(void *unused) {
    for (;;) {
        char *volatile batch = malloc(1 << 20);
        memset(batch, 1, 1 << 20);
        usleep(50000);
    }
    return unused;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int update = 1; update <= 20; update++) {
        usleep(50000);
        printf("Ep. 1 : Up. %d : Cost 9.5\n", update);
    }
    if (getenv("STALLWATCH_RESTARTS")) return 0;

    puts("Translating validation set...");
    if (count > 2) {
        char score[64];
        FILE *script = popen(arguments[2], "r");
        return fgets(score, sizeof score, script) == NULL;
    }
    pthread_t prefetcher;
    pthread_create(&prefetcher, NULL, prefetch, NULL);
    return pthread_join(prefetcher, NULL);
}
