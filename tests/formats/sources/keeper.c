/* Leaves a value in storage and a file in the data folder, and reads them back. */
#include <donjon_module.h>
#include <stdio.h>

DONJON_FUNCTION(fill) {
    FILE *file = fopen("notes", "w");
    if (!file || fputs("17", file) < 0 || fclose(file)) return donjon_fail(call, "cannot write");
    return donjon_storage_put(call, "count", donjon_int(42));
}

DONJON_FUNCTION(stored) {
    donjon_value count;
    if (donjon_storage_get(call, "count", &count)) return -1;
    return donjon_return_int(call, count.type == DONJON_INT ? count.as.integer : -1);
}

DONJON_FUNCTION(written) {
    int number;
    FILE *file = fopen("notes", "r");
    if (!file || fscanf(file, "%d", &number) != 1) return donjon_fail(call, "cannot read");
    fclose(file);
    return donjon_return_int(call, number);
}
