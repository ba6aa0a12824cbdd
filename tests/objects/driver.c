/* `program THREADS RUNS` runs net.o on what in.bin holds. For each run, out.bin gets its status, and then each output's
   count and floats. Buffers have exactly the sizes in the header, and those of the inputs are not aligned to vectors. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

#define CANNOT_CREATE 42
#define GUARD 12345.0f

int main(int argc, char **argv) {
    const size_t sizes[] = NET_INPUT_SIZES, capacities[] = NET_OUTPUT_CAPACITIES;
    float *inputs[NET_INPUT_COUNT], *outputs[NET_OUTPUT_COUNT];
    FILE *from = fopen("in.bin", "rb"), *to = fopen("out.bin", "wb");
    net *instance = argc == 3 ? net_create(atoi(argv[1])) : NULL;
    if (!instance) return CANNOT_CREATE;
    for (int i = 0; i < NET_INPUT_COUNT; i++) inputs[i] = (float *)malloc((sizes[i] + 1) * sizeof(float)) + 1;
    for (int i = 0; i < NET_OUTPUT_COUNT; i++) outputs[i] = (float *)malloc((capacities[i] + 1) * sizeof(float));
    for (int run = atoi(argv[2]); run > 0; run--) {
        for (int i = 0; i < NET_INPUT_COUNT; i++)
            if (fread(inputs[i], sizeof(float), sizes[i], from) != sizes[i]) return 1;
        for (int i = 0; i < NET_OUTPUT_COUNT; i++) outputs[i][capacities[i]] = GUARD;
        int32_t status = net_run(instance, (const float *const *)inputs, outputs);
        fwrite(&status, sizeof status, 1, to);
        for (int i = 0; i < NET_OUTPUT_COUNT; i++) {
            int32_t count = (int32_t)net_output_count(instance, i);
            if (outputs[i][capacities[i]] != GUARD) return 2;
            fwrite(&count, sizeof count, 1, to);
            fwrite(outputs[i], sizeof(float), (size_t)count, to);
        }
    }
    net_destroy(instance);
    return fclose(to);
}
