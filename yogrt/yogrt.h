/* The time that is left to a job of Banyan, through the interface of libyogrt. Link with -lyogrt. */
#ifndef BANYAN_YOGRT_H
#define BANYAN_YOGRT_H

#ifdef __cplusplus
extern "C" {
#endif

/* The seconds until the job is stopped, less the fudge factor. INT_MAX if there is no limit, or if it is not known.
 * -1 in every rank but 0. Most calls only read the clock. */
int yogrt_remaining(void);

/* Counts down from `seconds`, until the instance is next asked. */
void yogrt_set_remaining(int seconds);

/* The instance is asked every interval1 seconds, and every interval2 seconds once no more than interval2_start
 * seconds are left. The defaults are 900, 300 and 1800. A negative value counts as 0. */
void yogrt_set_interval1(int seconds);
void yogrt_set_interval2(int seconds);
void yogrt_set_interval2_start(int seconds);
int yogrt_get_interval1(void);
int yogrt_get_interval2(void);
int yogrt_get_interval2_start(void);

/* A margin in seconds, which yogrt_remaining() takes off. The default is 0. */
void yogrt_set_fudge_factor(int seconds);
int yogrt_get_fudge_factor(void);

/* Above 0, each answer of the instance is printed on standard error. */
void yogrt_set_debug(int level);
int yogrt_get_debug(void);

#ifdef __cplusplus
}
#endif

#endif
