/* A program that knows nothing of jaxhpc. `saver WAY VALUE [FILE]` saves VALUE, by default in a path of its own making. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int count, char **words) {
    const char *way = words[1], *value = words[2], *path = count > 3 ? words[3] : "store/state";
    int size = strlen(value);
#define WAY(name) if (!strcmp(way, name))
    WAY("fopen") return fputs(value, fopen(path, "w")) < 0;
    WAY("freopen") return fputs(value, freopen(path, "w", stdout)) < 0;
    WAY("creat") return write(creat(path, 0644), value, size) < 0;
    WAY("update") return write(open(path, O_RDWR | O_CREAT, 0644), value, size) < 0;
    WAY("openat") return write(openat(open("store", O_DIRECTORY), "state", O_WRONLY | O_CREAT, 0644), value, size) < 0;
    WAY("spawn") {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_addopen(&actions, 1, path, O_WRONLY | O_CREAT, 0644);
        int status, child;
        posix_spawnp(&child, "printf", &actions, NULL, (char *[]){"printf", words[2], NULL}, NULL);
        return wait(&status) < 0 || status;
    }
    WAY("look") return open(path, O_RDWR) < 0;
    if (write(creat(value, 0644), value, size) < 0) return 1;
    WAY("rename") return rename(value, path);
    WAY("link") return link(value, path);
    return 1;
}
