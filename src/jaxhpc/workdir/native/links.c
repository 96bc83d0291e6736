/* Makes each link of the task's mirror look like the file or folder to which it leads.
 *
 * Otherwise `find` and `du` would pass over the data, `tar` would store a link, and `cp -r` would make a second link,
 * through which a script then edits or deletes what it takes for a copy.
 */

#include "library.h"

#include <link.h>

#define LINK_MARK "/./" /* as in links.py */

int hides_links, is_rm;

/* The linked folder that a walk has last entered, and the folder of the mirror from which it came. */
static struct stat entered;
static char came_from[PATH_MAX];

/* With the links in sight, rm leaves the project's files alone, and uv and pixi leave the user's environment alone. */
void start_hiding_links(void) {
    const char *name = program_invocation_short_name;
    leads_to_twins = strcmp(name, "uv") && strcmp(name, "pixi");
    is_rm = !strcmp(name, "rm");
    hides_links = leads_to_twins && !is_rm;
    if (!strcmp(name, "git")) keep_git_in_the_mirror();
}

/* links.py calls this. */
void jaxhpc_show_links(void) { hides_links = leads_to_twins = 0; }

/* Another task's links must stay in sight, or jaxhpc would follow them as it takes that mirror down. */
int lies_in_the_mirror(int folder, const char *path) {
    const char *slash = strrchr(path, '/');
    char parent[strnlen(path, PATH_MAX) + strlen(mirror) + 3];
    strcpy(parent, ".");
    if (slash && slash - path < PATH_MAX) *(char *)mempcpy(parent, path, slash + 1 - path) = '\0';
    long opened = syscall(SYS_openat, folder, parent, O_PATH | O_CLOEXEC);
    if (opened < 0) return 0;
    find_folder(opened, parent, sizeof parent);
    syscall(SYS_close, opened);
    return starts_with(parent, mirror);
}

static int is_sqlite(struct dl_phdr_info *library, size_t size __attribute__((unused)), void *program) {
    return !!strcasestr(*library->dlpi_name ? library->dlpi_name : program, "sqlite");
}

/* SQLite must see the link, to keep its journal beside the database, where other tasks look for it. */
static int is_for_sqlite(const char *target) {
    int is_database = ends_with(target, ".db") || ends_with(target, ".sqlite") || ends_with(target, ".sqlite3");
    return is_database && dl_iterate_phdr(is_sqlite, program_invocation_short_name);
}

/* A script that empties runs/ means TensorBoard's files, and must not reach the results of other runs. */
static int is_a_run(const char *target) {
    struct stat status;
    long folder = syscall(SYS_openat, AT_FDCWD, target, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return 0;
    int has_record = !syscall(SYS_newfstatat, folder, "submissions", &status, 0) &&
                     !syscall(SYS_newfstatat, folder, "run.json", &status, 0);
    syscall(SYS_close, folder);
    return has_record;
}

/* Returns where one of our links leads, or else the path itself. A path that has our mark asks for the link. */
const char *seen_through(int folder, const char *path, char target[PATH_MAX]) {
    if (!hides_links || !path || !*path || starts_with(path, LINK_MARK)) return path;
    int error = errno;
    long length = syscall(SYS_readlinkat, folder, path, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = '\0';
    int is_hidden = starts_with(target, LINK_MARK) && lies_in_the_mirror(folder, path) && !is_for_sqlite(target) &&
                    !is_a_run(target);
    errno = error;
    return is_hidden ? target : path;
}

static int is_the_entered(int folder) {
    struct stat status;
    return *came_from && !syscall(SYS_newfstatat, folder, ".", &status, 0) && status.st_dev == entered.st_dev &&
           status.st_ino == entered.st_ino;
}

/* Returns what to open for a call that follows no link. A walk leaves a folder by "..", and checks where it arrives. */
const char *to_open(int folder, const char *path, int flags, char target[PATH_MAX]) {
    int error = errno;
    const char *found = seen_through(folder, path, target);
    if (found != path && flags & O_DIRECTORY && !strchr(path, '/')) {
        find_folder(folder, came_from, sizeof came_from);
        if (syscall(SYS_newfstatat, AT_FDCWD, target, &entered, 0)) *came_from = '\0';
    }
    if (path && !strcmp(path, "..") && is_the_entered(folder)) found = came_from;
    errno = error;
    return found;
}

/* Corrects an entry's type. A run's mirrors are not listed, since a walk would go through their links to all else. */
int is_listed(DIR *listing, const char *name, unsigned char *type) {
    if (!hides_links) return 1;
    char target[PATH_MAX];
    struct stat status;
    int error = errno, folder = dirfd(listing);
    int is_of_mirrors = !strcmp(name, ".work") && !syscall(SYS_newfstatat, folder, "run.json", &status, 0);
    int is_gone = 0;
    if (*type == DT_LNK && seen_through(folder, name, target) != name) {
        is_gone = syscall(SYS_newfstatat, AT_FDCWD, target, &status, AT_SYMLINK_NOFOLLOW);
        if (!is_gone) *type = IFTODT(status.st_mode);
    }
    errno = error;
    return !is_of_mirrors && !is_gone;
}

/* Does what rmdir could not, since the folder is a link. Returns what rmdir would. */
int remove_linked_folder(int folder, const char *path) {
    char target[PATH_MAX];
    if (errno != ENOTDIR || seen_through(folder, path, target) == path) return -1;
    return syscall(SYS_unlinkat, AT_FDCWD, target, AT_REMOVEDIR) ? -1 : syscall(SYS_unlinkat, folder, path, 0);
}
