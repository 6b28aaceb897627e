// Threads for a build without OpenMP, as on macOS, where the kernels would otherwise leave all cores but one idle.
#pragma once

#include <stdint.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

class Pool {
public:
    using Body = std::function<void(int64_t, int)>;

    // Calls body(task, thread) for every task. False, with none done, if another caller has the pool.
    static bool run(int64_t tasks, int64_t threads, const Body& body) {
        Pool& pool = of_this_process();
        const std::unique_lock turn(pool.caller, std::try_to_lock);
        if (turn) pool.share(tasks, threads, body);
        return turn.owns_lock();
    }

private:
    const pid_t process = getpid();
    std::mutex caller, state;
    std::condition_variable started, finished;
    const Body* job = nullptr;
    std::atomic<int64_t> next{0};
    int64_t count = 0, helpers = 0, places = 0, working = 0;  // `places` counts the helpers that may still join

    // A forked child has none of its parent's threads. Pools are never freed, since their threads never end.
    static Pool& of_this_process() {
        static std::atomic<Pool*> current{nullptr};
        Pool* pool = current;
        if (!pool || pool->process != getpid()) current = pool = new Pool;
        return *pool;
    }

    void share(int64_t tasks, int64_t threads, const Body& body) {
        std::unique_lock lock(state);
        try {
            for (; helpers < threads - 1; ++helpers) std::thread(&Pool::help, this).detach();
        } catch (const std::system_error&) {  // fewer threads do the same work
        }
        job = &body, count = tasks, next = 0, places = threads - 1;
        lock.unlock();
        started.notify_all();
        work(0);
        // A short job is over before a helper wakes, and does not wait for one.
        lock.lock();
        places = 0;
        finished.wait(lock, [&] { return !working; });
    }

    void help() {
        std::unique_lock lock(state);
        while (true) {
            started.wait(lock, [&] { return places > 0; });
            const int thread = places--;
            ++working;
            lock.unlock();
            work(thread);
            lock.lock();
            if (!--working) finished.notify_one();
        }
    }

    void work(int thread) {
        for (int64_t task = next++; task < count; task = next++) (*job)(task, thread);
    }
};
