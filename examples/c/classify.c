/* Prints the class of a binary PGM or PPM image, which has the net's height and width. */
#include <ctype.h>
#include <stdio.h>

#include "net.h"

static float image[NET_INPUT_0_SIZE], scores[NET_OUTPUT_0_CAPACITY];

/* The next number of the file's header, or -1. */
static int read_number(FILE *file) {
    int c, number;
    while (isspace(c = getc(file)) || c == '#')
        if (c == '#')
            while ((c = getc(file)) != '\n' && c != EOF) continue;
    ungetc(c, file);
    return fscanf(file, "%9d", &number) == 1 && isspace(getc(file)) ? number : -1;
}

static int read_image(FILE *file, int channels, int height, int width) {
    if (getc(file) != 'P' || getc(file) != (channels == 1 ? '5' : '6')) return 0;
    if (read_number(file) != width || read_number(file) != height || read_number(file) != 255) return 0;
    /* The file has each pixel's red, green and blue together. Caffe's nets take planes, with blue first. */
    for (int pixel = 0; pixel < height * width; pixel++)
        for (int channel = channels - 1; channel >= 0; channel--)
            image[channel * height * width + pixel] = (float)((getc(file) - MEAN) * SCALE);
    return !feof(file);
}

int main(int argc, char **argv) {
    const int shape[] = NET_INPUT_0_SHAPE;
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || !read_image(file, shape[1], shape[2], shape[3])) {
        fprintf(stderr, "give a binary %s image of %d by %d\n", shape[1] == 1 ? "PGM" : "PPM", shape[3], shape[2]);
        return 1;
    }
    fclose(file);

    const float *inputs[] = {image};
    float *outputs[] = {scores};
    net *classifier = net_create(0);
    if (!classifier || net_run(classifier, inputs, outputs)) {
        fprintf(stderr, "cannot run a net for %s here\n", NET_TARGET);
        return 1;
    }
    size_t best = 0;
    for (size_t label = 1; label < net_output_count(classifier, 0); label++)
        if (scores[label] > scores[best]) best = label;
    printf("class %u: %.4f\n", (unsigned)best, scores[best]);
    net_destroy(classifier);
    return 0;
}
