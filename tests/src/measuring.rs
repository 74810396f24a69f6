//! Helpers for benchmarks: tables of times, and the resource usage of a process.

use std::time::Duration;

/// Prints the header of a table of times. `count` is the title of the column with the number of samples.
pub fn print_header(count: &str) {
    println!(
        "| {:52} | {count:>9} | {:>11} | {:>11} |",
        "", "median", "worst"
    );
}

/// Prints a row of the table that [`print_header`] began, and returns the median and the worst time.
pub fn print_row(name: &str, mut times: Vec<Duration>) -> [Duration; 2] {
    times.sort();
    let both = [times[times.len() / 2], times[times.len() - 1]];
    let ([median, worst], count) = (both.map(|time| time.as_secs_f64() * 1e3), times.len());
    println!("| {name:52} | {count:9} | {median:8.1} ms | {worst:8.1} ms |");
    both
}

/// The most memory that a process has had resident.
pub fn peak_bytes(pid: u32) -> usize {
    proc_number(pid, "status", "VmHWM:") << 10
}

/// The number after `label` in one of a process's files in `/proc`.
pub fn proc_number(pid: u32, file: &str, label: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(label));
    line.unwrap()
        .trim()
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

/// The CPU time that the live threads of a process have had.
pub fn cpu_time(pid: u32) -> Duration {
    Duration::from_nanos(sum_threads(pid, "schedstat", |text| text.split(' ').next()))
}

/// How often the live threads of a process have gone to sleep, and so been woken.
pub fn wakeups(pid: u32) -> u64 {
    sum_threads(pid, "status", |text| {
        text.lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))
    })
}

fn sum_threads(pid: u32, file: &str, pick: fn(&str) -> Option<&str>) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let counts = threads.filter_map(|thread| {
        let text = std::fs::read_to_string(thread.ok()?.path().join(file)).ok()?;
        pick(&text)?.trim().parse::<u64>().ok()
    });
    counts.sum()
}
