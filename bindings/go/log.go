package fp8rt

import (
	"context"
	"log/slog"
)

// The values of fp8rt_log_level.
const (
	logWarning = 0
	logInfo    = 1
	logDebug   = 2
)

var slogLevels = [...]slog.Level{
	logWarning: slog.LevelWarn,
	logInfo:    slog.LevelInfo,
	logDebug:   slog.LevelDebug,
}

// logLevel returns the most detailed level that logger wants.
func logLevel(logger *slog.Logger) int32 {
	level := int32(logDebug)
	for level > logWarning && !logger.Enabled(context.Background(), slogLevels[level]) {
		level--
	}
	return level
}

func writeLog(logger *slog.Logger, level int32, message string) {
	// This may be one of the library's own threads, where no caller could receive a panic. The
	// message is lost, as it is when a handler returns an error.
	defer func() { _ = recover() }()
	logger.Log(context.Background(), slogLevels[level], message)
}
