# `make install` builds the library straight into its place, so it leaves nothing in this directory.
PREFIX ?= /usr/local
CFLAGS ?= -O2 -Wall -Wextra
root = $(DESTDIR)$(PREFIX)

.PHONY: install
install:
	install -D -m 644 yogrt.h "$(root)/include/yogrt.h"
	install -d "$(root)/lib"
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -fPIC -pthread -Wl,-soname,libyogrt.so.1 -o "$(root)/lib/libyogrt.so.1" yogrt.c
	ln -sf libyogrt.so.1 "$(root)/lib/libyogrt.so"
